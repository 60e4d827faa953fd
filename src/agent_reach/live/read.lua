-- Reads records of one tenant at one moment, so that none has left its queue or been renewed since it was listed.
-- KEYS: as for apply.lua.
-- ARGV: `keys` KEY... | `due` NOW LIMIT | `front` QUEUE LIMIT | `names` QUEUE | `sizes` QUEUE...
-- Returns MessagePack: numbers for `sizes`, keys for `names`, else [[key, version, value], ...].
local prefix, what = KEYS[1], ARGV[1]
local ranked, stream = prefix .. 'queue:', prefix .. 'stream:'
local keys = {}

if what == 'sizes' then
  local sizes = {}
  for index = 2, #ARGV do
    sizes[index - 1] = redis.call('ZCARD', ranked .. ARGV[index]) + redis.call('XLEN', stream .. ARGV[index])
  end
  return cmsgpack.pack(sizes)
elseif what == 'keys' then
  for index = 2, #ARGV do keys[index - 1] = ARGV[index] end
elseif what == 'due' then
  keys = redis.call('ZRANGEBYSCORE', prefix .. 'due', '-inf', ARGV[2], 'LIMIT', 0, ARGV[3])
else
  local limit = tonumber(ARGV[3] or 2147483647)
  keys = redis.call('ZRANGE', ranked .. ARGV[2], 0, limit - 1)
  local arrived = redis.call('XRANGE', stream .. ARGV[2], '-', '+', 'COUNT', limit)
  for _, entry in ipairs(arrived) do keys[#keys + 1] = entry[2][2] end
  if what == 'names' then return cmsgpack.pack(keys) end
end

local records = {}
for _, key in ipairs(keys) do
  local found = redis.call('HMGET', prefix .. 'record:' .. key, 'version', 'value')
  if found[1] then records[#records + 1] = {key, tonumber(found[1]), found[2]} end
end
return cmsgpack.pack(records)
