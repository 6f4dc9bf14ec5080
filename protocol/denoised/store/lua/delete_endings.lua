#!lua flags=allow-oom
-- Delete the entries that `lease_endings` gave, now that their events are stored, and end the lease.
redis.call('XDEL', key('endings'), unpack(args.ids))
if redis.call('GET', key('endings', 'lease')) == args.lease then
  redis.call('UNLINK', key('endings', 'lease'))
end
