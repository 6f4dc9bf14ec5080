#!lua flags=no-writes
-- One page of the open jobs in `args.source`: {the next cursor or false, now, rows, all lanes}.
-- A row is {entry id, data} for an unread command, and else {entry id, rid, state, user, attempt,
-- worker, tenant}.
-- requires unread
local PAGE = 500
local rows = {}

local function unread()
  local last, more = visit_entries(COMMANDS, args.cursor or '0-0', function(id, data)
    if is_generate(data) then rows[#rows + 1] = {id, data} end
  end)
  return more == 1 and last
end

local function add(rid, state)
  local job = read_job(rid, 'entry', 'user', 'attempt', 'worker', 'verdict', 'tenant')
  if job.entry and not job.verdict and (not args.user or job.user == args.user) then
    local attempt = tonumber(job.attempt) or 0
    rows[#rows + 1] = {job.entry, rid, state, job.user or false, attempt, job.worker or false,
      job.tenant or DEFAULT_TENANT}
  end
end

local function running()
  local page = redis.call('ZSCAN', key('leases'), args.cursor or 0, 'COUNT', PAGE)
  for i = 1, #page[2], 2 do add(page[2][i], 'running') end
  return page[1] ~= '0' and page[1]
end

local function waiting()
  local start = args.cursor and '(' .. args.cursor or '-'
  local page = redis.call('ZRANGE', key('lane', args.source), start, '+', 'BYLEX', 'LIMIT', 0, PAGE)
  for _, member in ipairs(page) do add(string.sub(member, ORDER_WIDTH + 1), 'queued') end
  return page[PAGE] or false
end

local read = ({unread = unread, running = running})[args.source] or waiting
return {read(), NOW, rows, LANES}
