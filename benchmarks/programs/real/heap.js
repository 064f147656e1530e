// Fills node's heap, and then replaces some of its entries, which leaves garbage.
const entries = new Map();
(async () => {
  for (let step = 0; step < 44000; step++) {
    entries.set(step % 34000, new Array(1000).fill(step + 0.5));
    if (step % 25 === 0) await new Promise((resume) => setTimeout(resume, 1));
  }
})();
