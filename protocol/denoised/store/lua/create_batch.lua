#!lua
-- Store a batch, for any gateway to take. An id that is known is left as it is.
-- requires files
local TRIMMED_AT_ONCE = 8
local batch, list = key('batch', args.id), key('batches', args.tenant)
if redis.call('EXISTS', batch) == 1 then return 'ok' end
if not read_file(args.input) then return 'no_input' end
if tonumber(redis.call('HGET', key('batch_counts'), args.tenant) or 0) >= args.max_open then
  return 'too_many'
end

redis.call('ZADD', key('batch_leases'), NOW, args.id)
redis.call('HSET', batch, 'tenant', args.tenant, 'input', args.input, 'request', args.request,
  'expires', NOW + args.window_ms)
add_to(key('batch_counts'), args.tenant, 1)
add_to(key('file', args.input), 'readers', 1)
for _, id in ipairs(redis.call('ZRANGE', list, 0, TRIMMED_AT_ONCE - 1)) do
  if redis.call('EXISTS', key('batch', id)) == 0 then redis.call('ZREM', list, id) end
end
redis.call('ZADD', list, 0, args.id)
redis.call('PEXPIRE', list, args.window_ms + 2 * UNREACHED_MS + BATCH_KEPT_MS)
return 'ok'
