#!lua flags=no-writes
-- A page of webhooks, each as {id, tenant, url, delivered, failed, pending, next events, given up}.
-- requires webhooks
local all = args.tenant and key('webhooks', args.tenant) or key('webhooks')

return each(redis.call('ZRANGE', all, args.start, args.start + args.count - 1), function(id)
  local fields = redis.call('HMGET', key('webhook', id), 'tenant', 'url', 'delivered', 'failed')
  local pending = each(events_due(id, '+inf', MAX_FAILED), function(event_id)
    return redis.call('HGET', key('webhook_events', id), event_id)
  end)
  local given_up = each(redis.call('XREVRANGE', key('webhook_failed', id), '+', '-'), function(entry)
    return field_of(entry[2], 'event')
  end)
  return {id, fields[1], fields[2], tonumber(fields[3] or 0), tonumber(fields[4] or 0),
    redis.call('ZCARD', key('webhook_due', id)), pending, given_up}
end)
