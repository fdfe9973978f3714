# Compiles lua/ and argparse into the program. Sets `embedded_lua` to the generated C file.
find_file(ARGPARSE_LUA argparse.lua PATH_SUFFIXES share/lua/5.4 share/lua/5.3 REQUIRED)
file(GLOB_RECURSE lua_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/lua/npp/*.lua)
# The REPL's help reads the annotations of the options.
list(APPEND lua_sources ${ARGPARSE_LUA} ${PROJECT_SOURCE_DIR}/lua/types/options.lua)

set(definitions "")
set(entries "")
foreach(source ${lua_sources})
  if(source STREQUAL ARGPARSE_LUA)
    set(file argparse.lua)
  else()
    file(RELATIVE_PATH file ${PROJECT_SOURCE_DIR}/lua ${source})
  endif()
  string(REGEX REPLACE "(/init)?\\.lua$" "" module ${file})
  string(REPLACE "/" "." module ${module})
  string(MAKE_C_IDENTIFIER "npp_source_${module}" symbol)
  string(APPEND definitions "EMBED(${symbol}, \"${source}\");\n")
  string(APPEND entries "    {\"${module}\", \"@${file}\", ${symbol}},\n")
endforeach()

set(embedded_lua ${PROJECT_BINARY_DIR}/embedded_lua.c)
file(CONFIGURE OUTPUT ${embedded_lua} @ONLY CONTENT [[
#include "bind/library/modules.h"
#define EMBED(symbol, path) \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"" path "\"\n.byte 0\n.popsection"); \
    extern const char symbol[] __attribute__((visibility("hidden")))
@definitions@
const NppEmbedded npp_embedded[] = {
@entries@    {0, 0, 0},
};
]])
set_source_files_properties(${embedded_lua} PROPERTIES OBJECT_DEPENDS "${lua_sources}")
