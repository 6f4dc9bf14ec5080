#!lua flags=allow-oom
-- Erase ended jobs. Answers 0 for one that has not ended, and erases nothing of it.
return each(args.items, function(item)
  local rid = item.rid
  local job = read_job(rid, 'state', 'entry')
  local lost = job.state == 'submitted' and not read_command(job.entry)
  if job.state and not ENDED[job.state] and not lost then return 0 end
  redis.call('UNLINK', key('job', rid), key('reply', rid), key('drafts', rid), key('abort', rid),
    key('response', rid))
  redis.call('ZREM', key('sweeps'), rid)
  return 1
end)
