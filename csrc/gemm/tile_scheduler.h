// Turns a running index into a tile of the output. Plain C++, so that host tests can walk every tile.
//
// The unit of work is a cluster's: a rectangle of neighbouring tiles, one for each of its CTAs. A
// rectangle may hang over the matrix's edge; its dead tiles still take part in the multicasts.
#pragma once

#include "gemm/params.h"

namespace fp8blk {

struct alignas(16) Tile {
  int batch;    // which weight; negative once the work is done
  int row;      // first row of `a` and `out`
  int row_end;  // rows from here on are not this product's
  int column;   // first row of `w`, first column of `out`

  FP8BLK_HOST_DEVICE bool exists() const { return batch >= 0; }
};

struct RowRange {
  int begin, end;
};

// A batch's last units are light if at most half of their rows are live, and all others are full.
enum class Units { kAll, kFull, kLight };

struct TileGrid {
  int tile_rows, tile_columns;
  int cluster_rows, cluster_columns;  // in tiles
  int raster_group;                   // cluster rows that sweep the weight together, so both stay in L2

  // A cluster's sides are 1 or 2.
  FP8BLK_HOST_DEVICE int rank_down(int rank) const { return rank & (cluster_rows - 1); }
  FP8BLK_HOST_DEVICE int rank_across(int rank) const { return rank >> (cluster_rows - 1); }
};

class TileScheduler {
 public:
  TileScheduler() = default;

  TileScheduler(const GemmShape& shape, const TileGrid& grid, const View& rows)
      : grid_(grid),
        rows_(rows.data),
        rows_stride_(rows.column_stride),
        m_(shape.m),
        weights_(shape.batches),
        listed_runs_(shape.listed_runs),
        units_across_(ceil_div(shape.n, grid.tile_columns * grid.cluster_columns)),
        routing_(shape.routing),
        unit_rows_(grid.tile_rows * grid.cluster_rows),
        units_in_group_(grid.raster_group * units_across_),
        raster_group_(grid.raster_group),
        units_in_weight_(clamped<int64_t>(units_in({0, m_}), 1, INT32_MAX)) {}

  // A batch is a run of rows that meet one weight. What comes from GPU memory is unchecked, so it is clamped.
  FP8BLK_HOST_DEVICE int batches() const { return listed_runs_ > 0 ? read(0, listed_runs_) : weights_; }

  FP8BLK_HOST_DEVICE int weight_of(int batch) const {
    return listed_runs_ > 0 ? read(3 * int64_t{batch} + 3, weights_ - 1) : batch;
  }

  FP8BLK_HOST_DEVICE RowRange rows_of(int batch, Units which = Units::kAll) const {
    if (routing_ == Routing::kDense) return {0, m_};
    const int64_t end = listed_runs_ > 0 ? 3 * int64_t{batch} + 2 : batch;
    const int begin = routing_ == Routing::kGrouped && end > 0 ? read(end - 1, m_) : 0;
    const RowRange rows{begin, greatest(begin, read(end, m_))};
    if (which == Units::kAll) return rows;
    const int unit_rows = grid_.tile_rows * grid_.cluster_rows;
    const unsigned full_rows = unit_rows_.divide(rows.end - begin + unit_rows / 2 - 1) * unit_rows;
    const int middle = begin + least<unsigned>(full_rows, rows.end - begin);
    return which == Units::kFull ? RowRange{begin, middle} : RowRange{middle, rows.end};
  }

  FP8BLK_HOST_DEVICE int64_t count_units(int first_batch, int end_batch, Units which = Units::kAll) const {
    if (routing_ == Routing::kDense) return greatest(end_batch - first_batch, 0) * units_in({0, m_});
    int64_t units = 0;
    for (int batch = first_batch; batch < end_batch; ++batch) units += units_in(rows_of(batch, which));
    return units;
  }

  // The tile of the cluster's CTA `rank` in the unit `index` after the start of `batch`, which must exist.
  FP8BLK_HOST_DEVICE Tile locate(int batch, int64_t index, int rank, Units which = Units::kAll) const {
    RowRange rows = rows_of(batch, which);
    if (routing_ == Routing::kDense && index >= units_in(rows)) {
      batch += index / units_in(rows);
      index %= units_in(rows);
    }
    while (index >= units_in(rows)) {
      index -= units_in(rows);
      rows = rows_of(++batch, which);
    }
    return tile_in(weight_of(batch), rows, index, rank);
  }

  // The same for a dense product, in a few instructions. `index` is under 2^31.
  FP8BLK_HOST_DEVICE Tile locate_dense(unsigned index, int rank) const {
    const unsigned weight = units_in_weight_.divide(index);
    return tile_in(weight, {0, m_}, index - weight * units_down({0, m_}) * units_across_, rank);
  }

 private:
  FP8BLK_HOST_DEVICE Tile tile_in(int weight, RowRange rows, unsigned unit, int rank) const {
    const unsigned group_top = units_in_group_.divide(unit) * grid_.raster_group,
                   within = unit - group_top * units_across_;
    const unsigned height = least<unsigned>(grid_.raster_group, units_down(rows) - group_top);
    const unsigned column =
        height == unsigned(grid_.raster_group) ? raster_group_.divide(within) : within / height;
    const int down = (group_top + within - column * height) * grid_.cluster_rows + grid_.rank_down(rank);
    const int across = column * grid_.cluster_columns + grid_.rank_across(rank);
    return {weight, rows.begin + down * grid_.tile_rows, rows.end, across * grid_.tile_columns};
  }

  FP8BLK_HOST_DEVICE int read(int64_t index, int most) const {
    return clamped(*reinterpret_cast<const int*>(rows_ + index * rows_stride_), 0, most);
  }

  FP8BLK_HOST_DEVICE unsigned units_down(RowRange rows) const {
    return unit_rows_.divide(rows.end - rows.begin + grid_.tile_rows * grid_.cluster_rows - 1);
  }

  FP8BLK_HOST_DEVICE int64_t units_in(RowRange rows) const {
    return int64_t{units_down(rows)} * units_across_;
  }

  TileGrid grid_;
  const char* rows_;
  int64_t rows_stride_;
  int m_, weights_, listed_runs_;
  int units_across_;
  Routing routing_;
  Divisor unit_rows_, units_in_group_, raster_group_,
      units_in_weight_;  // a CTA's first tile is on the critical path
};

struct alignas(8) BlockRange {
  int begin, end;
};

// The first K block of one of the `splits` CTAs that share a tile.
FP8BLK_HOST_DEVICE int split_point(int k_blocks, Divisor splits, int rank) {
  return splits.divide(k_blocks * rank);
}

}  // namespace fp8blk
