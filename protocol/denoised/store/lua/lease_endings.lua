#!lua flags=allow-oom
-- The oldest entries of the stream `endings`, unless another gateway has leased them.
local entries = redis.call('XRANGE', key('endings'), '-', '+', 'COUNT', args.count)
if #entries == 0 then return {} end
-- A gateway whose last try failed need not wait for its own lease.
if (redis.call('GET', key('endings', 'lease')) or args.lease) ~= args.lease then return {} end
redis.call('SET', key('endings', 'lease'), args.lease, 'PX', args.lease_ms)
return entries
