-- Runs busted inside npplua, from the repository's root:
--   build/npplua tests/run.lua [busted's options] [specs]
package.path = "tests/?.lua;" .. package.path

-- Tiny batches on several devices are the rule here. Specs that want this warning catch it first.
local errors = require "npp.errors"
local warn = errors.warn
function errors.warn(format, ...)
  if not format:format(...):find "^too few micro%-batches" then
    warn(format, ...)
  end
end

require "busted.runner" { standalone = false }
