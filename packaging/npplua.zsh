#compdef npplua
# The options are read from npplua's --help.
local -a subcommands=(bench chat doctor merge plan) subcommand
((CURRENT > 2)) && subcommand=(${subcommands[(r)${(b)words[2]}]})
if [[ $PREFIX == -* ]] && ((CURRENT == 2 || $#subcommand)); then
  compadd -- ${(fu)"$($words[1] $subcommand --help 2>/dev/null | grep -oE -- '--[a-z][a-z0-9-]*')"}
elif ((CURRENT == 2)); then
  _alternative 'commands:command:compadd -a subcommands' 'files:script:_files -g "*.lua"'
else
  _files
fi
