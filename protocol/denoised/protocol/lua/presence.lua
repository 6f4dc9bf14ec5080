-- A worker's short-lived record of itself.
local SELF = key('worker', args.worker)

local function is_present()
  return redis.call('ZSCORE', key('workers'), args.worker) and redis.call('EXISTS', SELF) == 1
end

local function show_presence(since)
  redis.call('ZADD', key('workers'), NOW + args.lease_ms, args.worker)
  redis.call('HSET', SELF, 'info', args.info, 'beat', NOW, 'since', since)
  redis.call('PEXPIRE', SELF, 2 * args.lease_ms)
end
