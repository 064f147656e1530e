#!/bin/sh
# Headless Chromium loads a page that fills memory, and must show the page's result.
set -e
cat >page.html <<'PAGE'
<body><script>
const blocks = Array.from({ length: 120 }, () => new Uint32Array(2 ** 18).fill(1));
let sum = 0;
for (let round = 0; round < 10; round++) for (const block of blocks) sum += block.indexOf(2);
document.write("sum=" + sum);
</script>
PAGE
timeout 120 chromium --headless --no-sandbox --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync \
    --host-resolver-rules='MAP * ~NOTFOUND' --user-data-dir="$PWD/profile" \
    --dump-dom "file://$PWD/page.html" | grep sum=-1200
