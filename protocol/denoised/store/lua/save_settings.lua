#!lua flags=allow-oom
-- Replace a tenant's record among the shared keys, unless it has changed since it was read.
if (redis.call('HGET', key('settings'), args.tenant) or nil) ~= args.before then return 0 end
redis.call('HSET', key('settings'), args.tenant, args.record)
return 1
