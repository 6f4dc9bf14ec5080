# Shared by the scripts beside it, which source it from the repository's root.
# `set_up EXTRAS` leaves .venv ready and first on PATH, with a server to run.

set_up() {
    PATH="$PWD/.venv/bin:$PATH"
    [ -x .venv/bin/pip ] || make_venv
    install_packages "$1"
    have_server || install_server
}

say() { printf '%s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

make_venv() {
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            say "Making .venv with $python."
            "$python" -m venv .venv || fail "On Debian or Ubuntu, first: apt-get install python3-venv"
            return
        fi
    done
    fail "Denoised needs Python 3.11 or later. Install it, or set PYTHON to its path."
}

install_packages() {
    stamp=".venv/installed-$1"
    wanted="$PWD $(cat pyproject.toml scripts/constraints.txt | cksum)"
    # The pattern lets "worker,gateway,dev" stand for "worker" too.
    if grep -qsxF "$wanted" "$stamp"*; then return 0; fi
    say "Installing Denoised and its packages into .venv. The first time takes a few minutes."
    python -m pip install --quiet --disable-pip-version-check \
        --constraint scripts/constraints.txt --editable ".[$1]"
    echo "$wanted" >"$stamp"
}

have_server() {
    for server in valkey-server redis-server; do
        if "$server" --version 2>/dev/null | grep -Eq ' v=([7-9]|[1-9][0-9])\.'; then return 0; fi
    done
    return 1
}

install_server() {
    for manager in apt-get brew micromamba conda; do
        have "$manager" || continue
        say "Found no Valkey or Redis 7 or later, so installing one with $manager."
        case $manager in
            apt-get) install_with_apt ;;
            brew) brew install valkey ;;
            *) install_from_conda_forge "$manager" ;;
        esac >&2 || continue
        hash -r
        if have_server; then return 0; fi
    done
    fail "Install Valkey, or Redis 7 or later, so that valkey-server or redis-server is on PATH."
}

# The redis-server package would start a system service. All it adds to redis-tools, besides
# that, is this link.
install_with_apt() {
    as_root apt-get update -qq &&
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-tools &&
        ln -sf /usr/bin/redis-check-rdb .venv/bin/redis-server
}

install_from_conda_forge() {
    "$1" create --yes --quiet --prefix "$PWD/.venv/server" \
        --override-channels --channel conda-forge redis-server &&
        ln -sf ../server/bin/redis-server ../server/bin/redis-cli .venv/bin/
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}
