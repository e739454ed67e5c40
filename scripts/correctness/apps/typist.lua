-- Types the end of a name in the second line, waits for a suggestion, accepts it, and saves the file.
local suggestion = require("minuet.virtualtext").action
local steps = coroutine.wrap(function()
  vim.api.nvim_input("2GAlt =")
  repeat
    coroutine.yield()
  until suggestion.is_visible()
  vim.api.nvim_input("<A-a>")
  coroutine.yield()
  vim.cmd("wq")
end)
vim.uv.new_timer():start(500, 500, vim.schedule_wrap(steps))
vim.defer_fn(function() vim.cmd("cquit") end, 30000)
