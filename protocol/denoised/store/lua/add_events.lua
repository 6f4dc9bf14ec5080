#!lua flags=allow-oom
-- Queue each event for the webhooks that its tenant had when it happened. A repeat adds nothing.
-- requires webhooks
local changed = {}

for _, item in ipairs(args.items) do
  local webhooks = key('webhooks', item.tenant)
  for _, id in ipairs(redis.call('ZRANGE', webhooks, '-inf', item.at_ms, 'BYSCORE')) do
    if not read_event(id, item.id) then
      local event = {body = item.body, since = NOW, attempts = 0}
      if redis.call('ZCARD', key('webhook_due', id)) < args.max_pending then
        write_event(id, item.id, event, NOW)
        changed[id] = true
      else
        event.error = 'Dropped: ' .. args.max_pending .. ' events were waiting, the limit.'
        record_failure(id, event)
      end
    end
  end
end

for id in pairs(changed) do schedule(id) end
