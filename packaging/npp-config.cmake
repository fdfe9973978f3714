# find_package(npp) gives the target npp::npp, which brings Lua 5.4 with it.
include(CMakeFindDependencyMacro)
find_dependency(Lua 5.4 EXACT)

if(NOT TARGET npp::npp)
  get_filename_component(npp_prefix ${CMAKE_CURRENT_LIST_DIR}/../../.. ABSOLUTE)
  add_library(npp::npp SHARED IMPORTED)
  set_target_properties(npp::npp PROPERTIES
    IMPORTED_LOCATION "${npp_prefix}/lib/libnpp.so"
    INTERFACE_INCLUDE_DIRECTORIES "${npp_prefix}/include;${LUA_INCLUDE_DIR}"
    INTERFACE_LINK_LIBRARIES "${LUA_LIBRARIES}")
endif()
