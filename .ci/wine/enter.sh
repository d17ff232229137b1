# shellcheck shell=bash
# Sourced: gives Wine a fresh prefix and a Python for Windows, both in $work.
need /usr/lib/wine/wine64 --no-install-recommends wine wine64
need /usr/bin/x86_64-w64-mingw32-gcc gcc-mingw-w64-x86-64-win32
need /usr/bin/clang clang
need /usr/bin/ld.lld lld

export WINEPREFIX=$work/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='ucrtbase=n,b;mscoree=;mshtml=' # NumPy needs the real C library
export HF_HUB_DISABLE_SYMLINKS=1 # Wine reports a link as made, and makes none
unset HF_HUB_ETAG_TIMEOUT          # Windows refuses a very long one
export HARNESS_WINDOWS_PYTHON=$work/python
export CC='clang --target=x86_64-w64-mingw32 -fuse-ld=lld'
CC+=" -L$(dirname "$(x86_64-w64-mingw32-gcc -print-libgcc-file-name)")"

if [[ ! -e $WINEPREFIX ]]; then
    micromamba create --quiet --yes --platform win-64 --prefix "$work/python" \
        --channel conda-forge python=3.11
    x86_64-w64-mingw32-gcc -shared .ci/wine/bcryptprimitives.c -o "$work/python/bcryptprimitives.dll"
fi
mkdir -p "$WINEPREFIX"
# Wine's services stay up, and must not hold a later command's pipe open.
{ wineserver --persistent && wine winecfg -v win10; } &>/dev/null
export WINEPATH="$work/python;$work/python/Library/bin"

# Python fails to start if its streams are files that Wine did not open.
windows() { wine "$@" < <(:) 2>&1 | tr -d '\r'; }
