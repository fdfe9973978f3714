# Read by CPack for each package. Its own search would make CUDA and MPI required too.
if(CPACK_GENERATOR STREQUAL DEB)
  set(folder ${CPACK_PACKAGE_DIRECTORY}/_CPack_Packages)
  file(WRITE ${folder}/debian/control "")
  execute_process(COMMAND dpkg-shlibdeps -O ${CPACK_NPP_PROGRAM} WORKING_DIRECTORY ${folder}
    OUTPUT_VARIABLE line OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "shlibs:Depends=" "" CPACK_DEBIAN_PACKAGE_DEPENDS "${line}")
endif()
