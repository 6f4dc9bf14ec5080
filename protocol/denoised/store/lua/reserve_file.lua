#!lua
-- Note a name before its bytes are written, so that they are removed if its record never comes.
-- requires files
redis.call('ZADD', key('file_removals'), 'NX', NOW + DAY_MS, args.id)
