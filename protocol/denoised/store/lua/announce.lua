-- Record an ending that is no job's, for the tenant's webhooks. `kind` is the event's type, such as
-- batch.completed. Call it in the script that makes the change, so that neither comes alone.
local MAX_ANNOUNCED = 100000

local function announce(tenant, kind, id)
  redis.call('XADD', key('endings'), 'MAXLEN', '~', MAX_ANNOUNCED, '*',
    'tenant', tenant, 'type', kind, 'id', id)
end
