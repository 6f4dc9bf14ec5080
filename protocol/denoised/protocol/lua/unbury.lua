#!lua flags=allow-oom
-- Remove a dead letter that has been submitted again.
return redis.call('XDEL', key('dead'), args.id)
