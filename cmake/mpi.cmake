# The MPI plug-in, libnpp_mpi.so, which the program loads when a launcher has started it.
set(NPP_MPI AUTO CACHE STRING "Build the MPI plug-in: ON, OFF, or AUTO if MPI is installed")

if(NPP_MPI STREQUAL AUTO)
  find_package(MPI COMPONENTS C)
elseif(NPP_MPI)
  find_package(MPI REQUIRED COMPONENTS C)
endif()
if(MPI_C_FOUND)
  add_library(npp_mpi MODULE src/ranks/mpi/plugin.c)
  target_include_directories(npp_mpi PRIVATE src kernels)
  target_link_libraries(npp_mpi PRIVATE MPI::MPI_C)
  add_dependencies(npplua npp_mpi)
endif()
