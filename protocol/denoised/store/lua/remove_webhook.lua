#!lua flags=allow-oom
-- Erase a webhook with its events. Returns how many were undelivered, or nil if it is unknown.
-- requires webhooks
local id = args.id
local tenant = redis.call('HGET', key('webhook', id), 'tenant')
if not tenant then return false end
local pending = redis.call('ZCARD', key('webhook_due', id))
redis.call('UNLINK', key('webhook', id), key('webhook_events', id), key('webhook_due', id),
  key('webhook_failed', id))
redis.call('ZREM', key('webhooks'), id)
redis.call('ZREM', key('webhooks', tenant), id)
schedule(id)
return pending
