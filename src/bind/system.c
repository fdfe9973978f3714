/* The few system calls that Lua's own library lacks. */
#include "bind/bind.h"

#include "base/clock.h"
#include "base/interrupt.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

static int clock_seconds(lua_State *L) {
    lua_pushnumber(L, npp_clock_seconds());
    return 1;
}

/* file_kind(path) -> "file" or "directory", the size, and when it was last written; nil if there is
 * nothing. */
static int file_kind(lua_State *L) {
    struct stat status;
    if (stat(luaL_checkstring(L, 1), &status) != 0) {
        return 0;
    }
    lua_pushstring(L, S_ISDIR(status.st_mode) ? "directory" : "file");
    lua_pushinteger(L, status.st_size);
    lua_pushnumber(L, (double)status.st_mtim.tv_sec + 1e-9 * (double)status.st_mtim.tv_nsec);
    return 3;
}

static int make_directory(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    return luaL_fileresult(L, mkdir(path, 0777) == 0 || errno == EEXIST, path);
}

/* sync_file(file): what was written has reached the disk. */
static int sync_file(lua_State *L) {
    luaL_Stream *stream = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    luaL_argcheck(L, stream->closef, 1, "the file is closed");
    return luaL_fileresult(L, fflush(stream->f) == 0 && fsync(fileno(stream->f)) == 0, NULL);
}

/* sync_path(path): a file's bytes, or a folder's entries, have reached the disk. */
static int sync_path(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    /* EINVAL: this file system has nothing to flush for a folder. */
    bool ok = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
    int reason = errno;
    if (descriptor >= 0) {
        close(descriptor);
    }
    errno = reason;
    return luaL_fileresult(L, ok, path);
}

static void release_directory(void *directory) {
    closedir(directory);
}

static const NppHandleType directory_type = {"npp.Directory", release_directory, NULL};

/* list_directory(path) -> the names in it, in no order; or nil and a message. */
static int list_directory(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    void **directory = npp_handle_push(L, &directory_type);
    lua_toclose(L, -1);
    *directory = opendir(path);
    if (!*directory) {
        return luaL_fileresult(L, false, path);
    }
    lua_newtable(L);
    for (lua_Integer count = 0;;) {
        errno = 0;
        const struct dirent *entry = readdir(*directory);
        if (!entry) {
            return errno ? luaL_fileresult(L, false, path) : 1;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) {
            lua_pushstring(L, entry->d_name);
            lua_rawseti(L, -2, ++count);
        }
    }
}

/* real_path(path) -> the absolute path, with no links in it; nil if there is nothing. */
static int real_path(lua_State *L) {
    char resolved[PATH_MAX];
    lua_pushstring(L, realpath(luaL_checkstring(L, 1), resolved));
    return 1;
}

/* free_bytes(folder) -> the room on its file system; 0 if it cannot be reached. */
static int free_bytes(lua_State *L) {
    struct statvfs status;
    bool known = statvfs(luaL_checkstring(L, 1), &status) == 0;
    lua_pushinteger(L, known ? (lua_Integer)(status.f_bavail * status.f_frsize) : 0);
    return 1;
}

static int hold_interrupts(lua_State *L) {
    lua_pushboolean(L, npp_interrupt_hold(lua_toboolean(L, 1)));
    return 1;
}

static int catch_termination(lua_State *L) {
    npp_interrupt_catch_termination(lua_toboolean(L, 1));
    return 0;
}

/* signals() -> whether one is waiting, and whether SIGTERM has come. */
static int signals(lua_State *L) {
    lua_pushboolean(L, npp_interrupt_waiting());
    lua_pushboolean(L, npp_interrupt_terminated());
    return 2;
}

/* terminal_width(descriptor) -> columns; nil if it is not a terminal. */
static int terminal_width(lua_State *L) {
    struct winsize size;
    if (ioctl((int)luaL_checkinteger(L, 1), TIOCGWINSZ, &size) != 0) {
        return 0;
    }
    lua_pushinteger(L, size.ws_col ? size.ws_col : 80);
    return 1;
}

static int peak_resident_bytes(lua_State *L) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    lua_pushinteger(L, (lua_Integer)usage.ru_maxrss * 1024);
    return 1;
}

static int trim_heap(lua_State *L) {
    lua_gc(L, LUA_GCCOLLECT);
    malloc_trim(0);
    return 0;
}

static int process_id(lua_State *L) {
    lua_pushinteger(L, getpid());
    return 1;
}

void npp_bind_system(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"clock", clock_seconds},
        {"file_kind", file_kind},
        {"make_directory", make_directory},
        {"sync_file", sync_file},
        {"terminal_width", terminal_width},
        {"peak_resident_bytes", peak_resident_bytes},
        {"trim_heap", trim_heap},
        {"process_id", process_id},
        {"sync_path", sync_path},
        {"list_directory", list_directory},
        {"real_path", real_path},
        {"free_bytes", free_bytes},
        {"hold_interrupts", hold_interrupts},
        {"catch_termination", catch_termination},
        {"signals", signals},
        {NULL, NULL},
    };
    npp_handle_register(L, &directory_type);
    luaL_setfuncs(L, functions, 0);
}
