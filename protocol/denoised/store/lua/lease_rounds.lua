#!lua flags=allow-oom
-- Lease the webhooks that have events due. Each is {id, url, secret, is silent, {{event id, body}}}.
-- Silent webhooks have room of their own, so however many there are, they keep no other waiting.
-- requires webhooks
local rounds = {}

local function lease(kind, room, size)
  local turns = key('webhook_turns', kind)
  for _, id in ipairs(redis.call('ZRANGE', turns, '-inf', NOW, 'BYSCORE', 'LIMIT', 0, room)) do
    redis.call('HSET', key('webhook', id), 'lease', args.lease, 'not_before', NOW + args.lease_ms)
    schedule(id)
    local events = each(events_due(id, NOW, size), function(event_id)
      return {event_id, read_event(id, event_id).body}
    end)
    local url, secret = unpack(redis.call('HMGET', key('webhook', id), 'url', 'secret'))
    rounds[#rounds + 1] = {id, url, secret, kind == 'silent' and 1 or 0, events}
  end
end

lease('answering', args.room, args.size)
lease('silent', args.silent_room, 1)  -- one post is enough to learn whether it is back
return rounds
