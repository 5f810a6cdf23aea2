# Sets `result` to the targets that `text` names and nvcc `version` can compile, each once, oldest first. Empty
# text and "all" name them all.
#
# Blackwell's target is 100f, for the whole family of B200 and B300, from nvcc 12.9 on. With 12.8, or when it
# alone is named, it is 100a, for the B200.
function(fp8blk_parse_cuda_archs text version result)
  if(version VERSION_LESS 12.4)
    message(FATAL_ERROR "fp8blk: nvcc is ${version}, and the kernels need 12.4 or newer; name one in CUDACXX, "
                        "or set FP8BLK_CUDA_ARCHS=none for the CPU ops and the other backends alone")
  endif()

  string(TOLOWER "${text}" lower)
  string(REGEX MATCHALL "[^ ,;]+" words "${lower}")
  if(NOT words OR words STREQUAL "all")
    set(words 90 100)
  endif()
  set(hopper "")
  set(blackwell "")
  foreach(word IN LISTS words)
    string(REGEX REPLACE "^(sm|compute)_?|\\.|\\+ptx$" "" arch "${word}")
    if(arch MATCHES "^90a?$")
      set(hopper 90a)
    elseif(NOT arch MATCHES "^10[03][af]?$")
      message(FATAL_ERROR "fp8blk: FP8BLK_CUDA_ARCHS has '${word}', but there are kernels only for 90, 100 and 103; "
                          "set it to 'all' to build them all, or to 'none' for the CPU ops alone")
    elseif(version VERSION_GREATER_EQUAL 12.9 AND NOT arch STREQUAL "100a")
      set(blackwell 100f)
    elseif(version VERSION_LESS 12.8 OR arch MATCHES "^103")
      message(WARNING "fp8blk: nvcc ${version} cannot compile for sm_${arch}, which is left out")
    elseif(NOT blackwell)
      set(blackwell 100a)
    endif()
  endforeach()

  set(archs ${hopper} ${blackwell})
  if(NOT archs)
    message(FATAL_ERROR "fp8blk: nvcc ${version} can compile for none of '${text}'; name 12.9 or newer in CUDACXX")
  endif()
  set(${result} "${archs}" PARENT_SCOPE)
endfunction()
