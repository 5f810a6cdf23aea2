# Sets `result` to a link, inside the build folder, to the folder of the installed Python package `module`.
# pip gives each isolated build a new random folder; through the link, compile commands stay the same and
# ccache recognises them.
function(fp8blk_link_python_package module distribution result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util; print(importlib.util.find_spec('${module}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "fp8blk: ${Python_EXECUTABLE} does not have the package ${distribution}; "
                        "install it, or build without --no-build-isolation")
  endif()
  set(link "${CMAKE_BINARY_DIR}/packages/${module}")
  file(MAKE_DIRECTORY "${CMAKE_BINARY_DIR}/packages")
  file(CREATE_LINK "${folder}" "${link}" SYMBOLIC)
  set(${result} "${link}" PARENT_SCOPE)
endfunction()
