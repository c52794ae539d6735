// On a narrow screen a dialog looks like a page of its own, so Back closes it. While any is open, the browser's
// history has one more entry.

let leaving = false;

export function closeDialogsOnBack(isNarrow) {
  const openDialogs = () => (isNarrow() ? [...document.querySelectorAll("dialog:modal")] : []);

  function matchHistory() {
    const isOpen = openDialogs().length > 0;
    if (leaving || isOpen === (history.state === "dialog")) return;
    leaving = !isOpen;
    if (isOpen) history.pushState("dialog", "");
    else history.back();
  }

  addEventListener("popstate", () => {
    const topmost = leaving ? null : openDialogs().at(-1);
    leaving = false;
    topmost?.dispatchEvent(new Event("cancel"));
    topmost?.close();
    matchHistory();
  });
  new MutationObserver(matchHistory).observe(document.body, { subtree: true, attributeFilter: ["open"] });
  matchHistory(); // A reload keeps the entry, and not the dialog.
}
