#!/bin/bash
# Prints: 100000
cat > settings.ini << END
sum = $((6 * 7))
END
# Bash puts one of this size in a temporary file.
wc -l <<< "$(seq 100000)"
