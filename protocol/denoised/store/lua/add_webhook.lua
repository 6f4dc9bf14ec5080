#!lua
-- Register a webhook. Returns 0 if its tenant has as many as it may.
if redis.call('ZCARD', key('webhooks', args.tenant)) >= args.limit then return 0 end
redis.call('HSET', key('webhook', args.id), 'tenant', args.tenant, 'url', args.url,
  'secret', args.secret)
redis.call('ZADD', key('webhooks'), NOW, args.id)
redis.call('ZADD', key('webhooks', args.tenant), NOW, args.id)
return 1
