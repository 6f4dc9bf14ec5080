import redis

from denoised.cli.server import private_server
from denoised.protocol.place import private_url


def test_half_a_script_in_the_file_is_never_replayed(shell):
    def count():
        with private_server(shell.folder), redis.Redis.from_url(private_url(shell.folder)) as bare:
            return bare.eval("redis.call('INCR', 'other') return redis.call('INCR', 'n')", 0)

    assert count() == 1
    (tail,) = shell.folder.glob("appendonlydir/*.incr.aof")
    with tail.open("ab") as file:
        file.write(b"*1\r\n$5\r\nMULTI\r\n*2\r\n$4\r\nINCR\r\n$1\r\nn\r\n*2\r\n$4\r\nIN")
    assert [count(), count()] == [2, 3]
