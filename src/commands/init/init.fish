# For ~/.config/fish/config.fish: vramguard init fish | source

# A function of your own stays as it is. Fish completes a function by its name, so the tools' completions work.
set -g __vramguard_tools @TOOLS@
for __vramguard_tool in $__vramguard_tools
    functions -q $__vramguard_tool
    or echo function $__vramguard_tool\; command @PROGRAM@ $__vramguard_tool \$argv\; end | source
end
set -e __vramguard_tool

# @COMPLETIONS@

# Prints the words from the tool's name on, and fails if there is none yet.
function __vramguard_tool_words
    set -l words (commandline -opc)
    while set -q words[2]
        set -l before $words[1]
        set -e words[1]
        if contains -- (string replace -r '.*/' '' -- $words[1]) $__vramguard_tools; and test "$before" != --tool
            string escape -- $words
            return 0
        end
    end
    return 1
end
complete -c vramguard -n '__vramguard_tool_words >/dev/null' -f -a '(complete -C (string join " " -- (__vramguard_tool_words) (commandline -ct | string collect -a)))'
