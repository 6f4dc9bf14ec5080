-- A worker's short-lived record of itself.
local SELF = key('worker', args.worker)

local function is_present()
  return redis.call('ZSCORE', key('workers'), args.worker) and redis.call('EXISTS', SELF) == 1
end

local function write_presence(since)
  redis.call('ZADD', key('workers'), NOW + args.lease_ms, args.worker)
  redis.call('HSET', SELF, 'info', args.info, 'beat', NOW, 'since', since,
    'profile', args.profile, 'weights', args.weights, 'layout', LAYOUT)
  redis.call('PEXPIRE', SELF, 2 * args.lease_ms)
end

-- The live workers that take jobs. `weights` maps each adapter, and '' for none, to a fingerprint.
local function serving_workers()
  local found = {}
  for _, id in ipairs(live_workers()) do
    local profile, weights, info =
      unpack(redis.call('HMGET', key('worker', id), 'profile', 'weights', 'info'))
    info = profile and cjson.decode(info)
    if info and not info.draining then
      found[#found + 1] =
        {profile = profile, weights = cjson.decode(weights), context = info.context_length}
    end
  end
  return found
end
