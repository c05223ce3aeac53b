// Streams a task's output into the page.

import { Refusal, ask } from "./host.js";

const KEPT_CHARACTERS = 300_000;
// oxlint-disable-next-line no-control-regex
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** @type {{ pane: HTMLElement, stop: AbortController } | null} */
let current = null;

/** Drops colours, and what a progress bar has drawn over. @param {string} text */
function asDrawn(text) {
  const lastDrawing = (/** @type {string} */ line) => line.split("\r").findLast(Boolean) ?? "";
  return text.replace(TERMINAL_CODES, "").split("\n").map(lastDrawing).join("\n");
}

/** @param {HTMLElement} pane @param {AbortSignal} signal */
async function stream(pane, signal) {
  pane.dataset.empty = "Waiting for output…";
  const answer = await ask(pane.dataset.log ?? "", { signal });
  const reader = answer.body?.pipeThrough(new TextDecoderStream()).getReader();
  // Finished lines are only ever added to or dropped, so a selection in them lasts.
  const open = document.createElement("span");
  let [unfinished, kept] = ["", 0];
  for (let part = await reader?.read(); part?.value !== undefined; part = await reader?.read()) {
    if (open.parentNode !== pane) pane.replaceChildren(open);
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 24;
    const text = unfinished + part.value;
    const end = Math.max(text.lastIndexOf("\n") + 1, text.length - KEPT_CHARACTERS);
    const lines = Object.assign(document.createElement("span"), { textContent: asDrawn(text.slice(0, end)) });
    if (end > 0) open.before(lines);
    unfinished = text.slice(end);
    open.textContent = asDrawn(unfinished);
    kept += lines.textContent.length;
    while (kept > KEPT_CHARACTERS && pane.firstChild !== lines && pane.firstChild !== open) {
      kept -= pane.firstChild?.textContent?.length ?? 0;
      pane.firstChild?.remove();
      pane.dataset.cut = "[earlier output is left out; `heddle logs` has it all]";
    }
    if (isAtEnd) pane.scrollTop = pane.scrollHeight;
  }
  pane.dataset.empty = "There is no output.";
}

/**
 * Call after each change to the page. A hidden tab gives up its stream, as a browser has only six
 * connections for all of a site's tabs.
 */
export function followLog() {
  const pane = document.hidden ? null : document.querySelector("[data-log]");
  if (pane === current?.pane) return;
  current?.stop.abort();
  current = null;
  if (!(pane instanceof HTMLElement)) return;
  const own = (current = { pane, stop: new AbortController() });
  stream(pane, own.stop.signal).catch((error) => {
    if (error instanceof Refusal && error.status < 500) pane.dataset.empty = error.message;
    // The next refresh starts it again.
    else if (current === own) current = null;
  });
}
