-- `luarocks --lua-version 5.4 make`, in a checkout, once scripts/build.sh has installed libraries.
rockspec_format = "3.0"
package = "npp"
version = "scm-1"
source = { url = "git+file://." }
description = {
  summary = "Fine-tunes quantized Hugging Face models over GPUs or CPU cores",
  license = "MIT",
}
supported_platforms = { "linux" }
dependencies = { "lua >= 5.4, < 5.5" }
build = {
  type = "command",
  build_command = "cmake -G Ninja -B build-rock -DNPP_ROCK_DIR='$(LIBDIR)' -DNPP_MPI=OFF"
    .. " && cmake --build build-rock",
  install_command = "cmake --install build-rock",
  copy_directories = { "docs" },
}
