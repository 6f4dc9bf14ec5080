#!lua flags=allow-oom
-- Give a queue its copies of tenants' settings, except where it has newer ones.
-- requires turns
for _, item in ipairs(args.items) do
  local stored = redis.call('HGET', key('settings'), item.tenant)
  if not stored or cjson.decode(stored).version < item.version then
    redis.call('HSET', key('settings'), item.tenant, item.settings)
    restore_turns(tenant_of(item.tenant))
  end
end
