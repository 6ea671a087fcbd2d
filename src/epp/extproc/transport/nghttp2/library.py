"""Finds libnghttp2 and declares the part of it that we use. cffi's ABI mode needs no compiler."""

import functools
import logging
import os
import sys
from pathlib import Path
from typing import Any

from epp.core.errors import SetupError

log = logging.getLogger(__name__)

PATH_VARIABLE = "EPP_NGHTTP2_LIBRARY"

# A pointer that Python never follows is declared as `address`, an integer, which is cheaper to convert.
_DECLARATIONS = """
typedef uintptr_t address;
typedef struct { const char *name, *value; size_t namelen, valuelen; uint8_t flags; } nv;
typedef struct { int32_t id; uint32_t value; } setting;

typedef int (*on_header)(address, address, char *, size_t, char *, size_t, uint8_t, address);
typedef int (*on_frame_recv)(address, address, address);
typedef int (*on_stream_close)(address, int32_t, uint32_t, address);

const char *nghttp2_strerror(int);
int nghttp2_session_callbacks_new(address *);
void nghttp2_session_callbacks_del(address);
void nghttp2_session_callbacks_set_on_header_callback(address, on_header);
void nghttp2_session_callbacks_set_on_frame_recv_callback(address, on_frame_recv);
void nghttp2_session_callbacks_set_on_stream_close_callback(address, on_stream_close);
int nghttp2_option_new(address *);
void nghttp2_option_del(address);
void nghttp2_option_set_no_http_messaging(address, int);
void nghttp2_option_set_no_closed_streams(address, int);
void nghttp2_option_set_stream_reset_rate_limit(address, uint64_t, uint64_t);
void nghttp2_option_set_glitch_rate_limit(address, uint64_t, uint64_t);
void nghttp2_option_set_max_continuations(address, size_t);
int nghttp2_session_server_new2(address *, address, address, address);
void nghttp2_session_del(address);
ssize_t nghttp2_session_mem_recv(address, const char *, size_t);
ssize_t nghttp2_session_mem_send(address, char **);
int nghttp2_session_want_read(address);
int nghttp2_session_terminate_session(address, uint32_t);
uint32_t nghttp2_session_get_remote_settings(address, int);
int32_t nghttp2_session_get_last_proc_stream_id(address);
int nghttp2_submit_settings(address, uint8_t, setting *, size_t);
int32_t nghttp2_submit_headers(address, uint8_t, int32_t, address, nv *, size_t, address);
int nghttp2_submit_rst_stream(address, uint8_t, int32_t, uint32_t);
int nghttp2_submit_ping(address, uint8_t, address);
int nghttp2_submit_shutdown_notice(address);
int nghttp2_submit_goaway(address, uint8_t, int32_t, uint32_t, address, size_t);
"""


def available() -> bool:
    """Whether `start` can work here."""
    try:
        load()
    except SetupError as error:
        log.log(logging.WARNING if os.environ.get(PATH_VARIABLE) else logging.DEBUG, "%s", error)
        return False
    return True


def load() -> tuple[Any, Any]:
    """cffi's `ffi` and `lib`."""
    return _load(os.environ.get(PATH_VARIABLE, ""))


@functools.cache
def _load(chosen: str) -> tuple[Any, Any]:
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    name = "libnghttp2.14.dylib" if sys.platform == "darwin" else "libnghttp2.so.14"
    nearby = [Path(prefix, "lib", name) for prefix in (sys.prefix, sys.base_prefix, "/opt/homebrew")]
    failures = []
    for candidate in [chosen] if chosen else [name, *(str(path) for path in nearby if path.exists())]:
        try:
            lib: Any = ffi.dlopen(candidate)
            lib.nghttp2_option_set_no_closed_streams  # noqa: B018 - the newest call that we cannot do without
            # Hardened kernels refuse the executable memory that a callback needs.
            ffi.callback("int(int)", abs)
        except (OSError, AttributeError, MemoryError) as error:
            failures.append(str(error).partition(".  Additionally")[0])
        else:
            return ffi, lib
    raise SetupError(
        f"libnghttp2 does not load ({'; '.join(failures)}): install it (on Debian, libnghttp2-14), "
        f"set {PATH_VARIABLE} to the library's file, or use --transport grpcio"
    )
