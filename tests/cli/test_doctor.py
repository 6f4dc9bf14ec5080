import json

import redis


def test_doctor_reports_the_kernels_and_a_server_that_could_lose_jobs(shell, redis_url):
    with redis.Redis.from_url(redis_url) as server:
        version = server.info().get("valkey_version") or server.info()["redis_version"]
        server.config_set("maxmemory-policy", "allkeys-lru")
        try:
            report = json.loads(shell.output("doctor", "--json", "--dtype", "float32"))
        finally:
            server.config_set("maxmemory-policy", "noeviction")
    kernels = {kernel["operation"]: kernel for kernel in report["machine"]["kernels"]}
    assert report["machine"]["device"] == "cpu"
    assert kernels["linear"]["form"].startswith(("c-avx", "onednn"))
    assert kernels["linear"]["error"] < 1e-5
    assert report["server"]["version"].endswith(version)
    assert "allkeys-lru" in report["server"]["warnings"][0]


def test_doctor_still_shows_the_device_when_the_server_is_down(shell):
    done = shell.run("doctor", "--redis-url", f"unix://{shell.folder}/none.sock")
    assert (done.returncode, done.stderr) == (1, "")
    assert "onednn" in done.stdout
    assert "Cannot reach the server" in done.stdout


def test_doctor_names_a_device_that_is_not_there(shell):
    done = shell.run("doctor", "--device", "cuda:99")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: The device cuda:99 is not there")
