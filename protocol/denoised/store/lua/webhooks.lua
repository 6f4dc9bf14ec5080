-- Webhooks and their undelivered events, in the slot that belongs to no queue.
--
--   webhooks              zset    every webhook's id, by when it was added
--   webhooks:<tenant>     zset    the same for one tenant
--   webhook:<id>          hash    `tenant`, `url`, `secret`; the counts `delivered` and `failed`;
--                                 `lease`, the token of the gateway that posts to it now;
--                                 `not_before`, when that lease or a pause ends;
--                                 `silent`, set if its last round of posts got no answer at all
--   webhook_events:<id>   hash    event id -> JSON: `body`, `since`, `attempts` and perhaps `error`
--   webhook_due:<id>      zset    event id -> when it is to be posted
--   webhook_failed:<id>   stream  `event`: the same JSON, for the latest that were given up
--   webhook_turns:<kind>  zset    webhook id -> its next round. `kind` is `answering` or `silent`
local MAX_FAILED = 100

local function read_event(id, event_id)
  local text = redis.call('HGET', key('webhook_events', id), event_id)
  return text and cjson.decode(text)
end

local function write_event(id, event_id, event, due)
  redis.call('HSET', key('webhook_events', id), event_id, cjson.encode(event))
  redis.call('ZADD', key('webhook_due', id), due, event_id)
end

local function remove_event(id, event_id)
  redis.call('HDEL', key('webhook_events', id), event_id)
  redis.call('ZREM', key('webhook_due', id), event_id)
end

local function record_failure(id, event)
  redis.call('XADD', key('webhook_failed', id), 'MAXLEN', MAX_FAILED, '*',
    'event', cjson.encode(event))
  redis.call('HINCRBY', key('webhook', id), 'failed', 1)
end

local function events_due(id, by, limit)
  return redis.call('ZRANGE', key('webhook_due', id), '-inf', by, 'BYSCORE', 'LIMIT', 0, limit)
end

-- Set the time of a webhook's next round, or cancel that if it has no events.
local function schedule(id)
  redis.call('ZREM', key('webhook_turns', 'answering'), id)
  redis.call('ZREM', key('webhook_turns', 'silent'), id)
  local due = redis.call('ZRANGE', key('webhook_due', id), 0, 0, 'WITHSCORES')[2]
  if not due then return end
  local not_before, silent = unpack(redis.call('HMGET', key('webhook', id), 'not_before', 'silent'))
  redis.call('ZADD', key('webhook_turns', silent and 'silent' or 'answering'),
    math.max(tonumber(due), tonumber(not_before or 0)), id)
end
