# With NPP_FUZZ, the program holds libFuzzer, for tests/fuzz.
option(NPP_FUZZ "Link libFuzzer into the program; goes with NPP_SANITIZE=address,undefined" OFF)
if(NPP_FUZZ)
  file(GLOB runtimes /usr/lib/llvm-*/lib/clang/*/lib/linux)
  find_library(NPP_LIBFUZZER clang_rt.fuzzer_no_main-${CMAKE_SYSTEM_PROCESSOR}
    PATHS ${runtimes} REQUIRED)
  file(GLOB parsers src/tokenizer/*.c src/io/*.c src/bind/csv.c src/bind/input.c src/bind/json.c)
  set_source_files_properties(${parsers} PROPERTIES COMPILE_OPTIONS -fsanitize-coverage=trace-pc)
  set_target_properties(npp PROPERTIES EXCLUDE_FROM_ALL ON)
  target_sources(npplua PRIVATE tests/fuzz/driver.c)
  target_link_libraries(npplua PRIVATE ${NPP_LIBFUZZER} stdc++)
  target_link_options(npplua PRIVATE
    LINKER:--wrap=__sanitizer_cov_trace_pc,--export-dynamic-symbol=luaopen_npp_fuzz)
endif()
