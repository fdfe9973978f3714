/* Finds the back end for a kind of device, opening its plug-in on first use. */
#ifndef NPP_PLUGIN_H
#define NPP_PLUGIN_H

#include "device/backend.h"

#include <limits.h>

enum { NPP_PLUGIN_PATH_BYTES = PATH_MAX + 32 };

/* Writes the path of a plug-in, which lies beside the program, or beside libnpp. */
bool npp_plugin_locate(const char *file, const char *feature, char *path, NppError *error);

/* `kind` is "cpu" or "cuda". */
const NppBackend *npp_backend_find(const char *kind, NppError *error);

#endif
