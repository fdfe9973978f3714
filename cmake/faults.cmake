# npplua with allocations that can be made to fail, for tests/spec/allocation_spec.lua.
add_executable(npplua-faults ${launcher_sources} tests/faults/allocator.c)
target_link_libraries(npplua-faults PRIVATE npp_lua PkgConfig::LUA PkgConfig::LIBEDIT)
foreach(name malloc calloc realloc strdup aligned_alloc posix_memalign pthread_create)
  target_link_options(npplua-faults PRIVATE LINKER:--wrap=${name})
endforeach()
target_link_options(npplua-faults PRIVATE LINKER:--export-dynamic-symbol=luaopen_npp_faults)
if(NPP_FUZZ) # the parsers then report their branches, and nothing here listens
  target_link_options(npplua-faults PRIVATE LINKER:--wrap=__sanitizer_cov_trace_pc)
endif()
