// Keeps a page that redraws itself from pulling things out from under a finger or the keyboard's focus.

const LONGEST_PRESS_MS = 10_000;
const UNTIL_CLICK_MS = 200;

let stillUntil = 0;
let focused = null;

addEventListener("pointerdown", () => (stillUntil = performance.now() + LONGEST_PRESS_MS));
for (const type of ["pointerup", "pointercancel"]) {
  addEventListener(type, () => (stillUntil = performance.now() + UNTIL_CLICK_MS));
}
addEventListener("focusin", ({ target }) => (focused = target));

// A row that moved during a tap would hand the tap to its neighbour.
export async function handsOff() {
  while (performance.now() < stillUntil) await new Promise((resume) => setTimeout(resume, 50));
}

// If what had the focus is gone or disabled, the first of `heirs` that can take it does.
export function keepFocus(...heirs) {
  const isUsable = (element) => element?.isConnected && !element.disabled && element.getClientRects().length;
  if (!focused || isUsable(focused)) return;
  for (const heir of heirs.filter(isUsable)) {
    heir.focus({ preventScroll: true });
    if (document.activeElement === heir) return;
  }
}
