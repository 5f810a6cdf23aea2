# Sets `result` to the architectures that `text` names, each once, spelled and ordered as in `supported`.
# Empty text names them all.
function(fp8blk_parse_cuda_archs text result)
  set(supported 90a 100a)

  string(TOLOWER "${text}" lower)
  string(REGEX MATCHALL "[^ ,;]+" words "${lower}")
  set(named "")
  foreach(word IN LISTS words)
    string(REGEX REPLACE "^(sm|compute)_?|\\." "" arch "${word}")
    string(REGEX REPLACE "([0-9])$" "\\1a" arch "${arch}")
    if(NOT arch IN_LIST supported)
      list(JOIN supported ", " choices)
      message(FATAL_ERROR "fp8blk: FP8BLK_CUDA_ARCHS has '${word}', but there are kernels only for ${choices}; "
                          "leave it unset to build them all, or set it to 'none' for the CPU ops alone")
    endif()
    list(APPEND named ${arch})
  endforeach()

  set(archs "")
  foreach(arch IN LISTS supported)
    if(NOT named OR arch IN_LIST named)
      list(APPEND archs ${arch})
    endif()
  endforeach()
  set(${result} "${archs}" PARENT_SCOPE)
endfunction()
