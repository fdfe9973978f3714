---@meta
-- The part of "npp.core" that npp.data is made of. A fault of a file comes as nil and a message.
-- luacheck: ignore 241

---@class npp.core
local core = {}

---@class npp.Input
---@field read fun(self): string?, integer|string text ("" at the end), and the position in the file
---@field close fun(self)

---@param path string
---@param encoding? string
---@return npp.Input?
---@return string? problem
function core.open_input(path, encoding) end

---@class npp.Parquet
---@field read fun(self): string?, string? a row as JSON; "" at the end
---@field close fun(self)

---@param library string
---@param pattern string
---@return npp.Parquet?
---@return string? problem
function core.open_parquet(library, pattern) end

---@param text string a binary column's value in a row of Parquet
---@return string bytes
function core.unescape_blob(text) end

---@class npp.Cells
---@field [integer] string
---@field line integer how many lines came before the row

---@class npp.CsvParser
---@field feed fun(self, text: string): npp.Cells[], boolean, integer
---@field close fun(self)

---@param delimiter string
---@param has_quotes boolean
---@param trims_spaces boolean
---@return npp.CsvParser
function core.csv_parser(delimiter, has_quotes, trims_spaces) end

---@param text string
---@param first integer
---@param last integer
---@return integer
function core.count_newlines(text, first, last) end

---@param text string
---@param first integer
---@param is_final boolean
---@return string? value nil if more text is needed
---@return integer after
function core.cut_json(text, first, is_final) end

---@class npp.Spool
---@field append fun(self, bytes: string)
---@field read fun(self, offset: integer, size: integer): string
---@field put fun(self, value: any): integer, integer
---@field get fun(self, offset: integer, size: integer): any
---@field close fun(self)

---@param folder string
---@param memory integer bytes
---@return npp.Spool
function core.spool(folder, memory) end

---@param list integer[]
---@param limit integer
---@param are_labels boolean
---@return integer? largest
---@return integer hash or the index of the first bad item
function core.survey_ids(list, limit, are_labels) end
