if(NOT TARGET edgerun::edgerun)
  add_library(edgerun::edgerun SHARED IMPORTED)
  # The run path is a link option so that it survives `cmake --install`, as colcon runs it.
  set_target_properties(edgerun::edgerun PROPERTIES
    IMPORTED_LOCATION "$edgerun_prefix/lib/libedgerun.so"
    IMPORTED_SONAME libedgerun.so
    INTERFACE_INCLUDE_DIRECTORIES "$edgerun_prefix/include"
    INTERFACE_LINK_OPTIONS "LINKER:-rpath,$edgerun_prefix/lib")
endif()
