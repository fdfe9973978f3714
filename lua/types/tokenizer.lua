---@meta
-- The functions of "npp.core" that src/bind/tokenizer.c adds.
-- luacheck: ignore 241

---@class npp.core
local core = {}

---@class npp.TokenizerEngine
local Engine = {}

---@param description string JSON in the layout of tokenizer.json
---@return npp.TokenizerEngine? engine
---@return string? problem
---@return integer? line if the JSON itself is at fault
function core.tokenizer(description) end

---@param bytes string
---@return string
function core.base64(bytes) end

---@param token string JSON in the layout of an entry of "added_tokens"
---@return true? ok
---@return string? problem
function Engine:add(token) end

---@param token string
---@return integer? id
---@return boolean is_added
function Engine:find(token) end

---@param id integer
---@return string? text
---@return table? flags of an added token
function Engine:token(id) end

---@param description string JSON in the layout of "post_processor"
---@return true? ok
---@return string? problem
function Engine:set_post_processor(description) end

---@return integer size one more than the highest id
---@return integer next_id what a new token would get
function Engine:size() end

---@param text string
---@param pair string?
---@param add_special_tokens boolean
---@param offsets boolean
---@return integer[]? ids
---@return integer[]|string type_ids with a pair or offsets; or the problem
---@return integer[] parts with a pair or offsets
---@return integer[] starts with offsets
---@return integer[] stops with offsets
function Engine:encode(text, pair, add_special_tokens, offsets) end

---@param ids integer[]
---@param skip_special_tokens boolean
---@return string? text
---@return string? problem
function Engine:decode(ids, skip_special_tokens) end
