// Shows the page that the address names, keeps it fresh, and sends its forms.

import { Refusal, ask, explain, fragment, keep, session } from "./host.js";
import { followLog } from "./log.js";
import { morph } from "./morph.js";

const USUAL_PAUSE_SECONDS = 2;
const TYPING_PAUSE_MS = 200;
const SECRET = /heddle1\.[\w-]+/;

/** @param {string} id */
const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [page, trouble, signInForm] = [part("page"), part("trouble"), part("sign-in")];
const sections = Array.from(part("sections").querySelectorAll("a"));

let timer = 0;
let request = new AbortController();
/** The address whose page is on show. */
let shown = "";

/** @param {string} message */
function complain(message) {
  trouble.hidden = !message;
  if (trouble.textContent !== message) trouble.textContent = message;
}

function showSession() {
  const user = session()?.user;
  part("user").textContent = user ?? "";
  part("sign-out").hidden = !user;
  signInForm.hidden = Boolean(user);
  if (!user) page.replaceChildren();
  return Boolean(user);
}

/** Fills the parts of a page that come apart from it. */
function loadParts() {
  for (const holder of page.querySelectorAll("[data-load]:not([aria-busy])")) {
    holder.ariaBusy = "true";
    fragment(holder.getAttribute("data-load") ?? "").then(
      (content) => {
        holder.replaceChildren(content);
        holder.ariaBusy = "false";
      },
      () => holder.removeAttribute("aria-busy"),
    );
  }
}

/** @param {DocumentFragment} content @param {boolean} isNew */
function show(content, isNew) {
  if (isNew) {
    page.replaceChildren(content);
    page.focus({ preventScroll: true });
    const { top = 0, link = "" } = history.state ?? {};
    const row = page.querySelector(`a[data-row][href="${CSS.escape(link)}"]`);
    if (row instanceof HTMLElement) row.focus({ preventScroll: true });
    scrollTo(0, top);
    if (!top) document.getElementById(location.hash.slice(1))?.scrollIntoView();
  } else {
    morph(page, content);
  }
  document.title = `${page.firstElementChild?.getAttribute("data-title")} · Heddle`;
  loadParts();
}

async function refresh() {
  clearTimeout(timer);
  request.abort();
  const { signal } = (request = new AbortController());
  const section = `/${location.pathname.split("/")[1]}`;
  for (const link of sections) link.ariaCurrent = link.pathname === section ? "page" : null;
  if (!showSession() || document.hidden) return followLog();
  const address = location.pathname + location.search;
  const path = location.pathname === "/" ? "/overview" : location.pathname;
  let pause = USUAL_PAUSE_SECONDS;
  try {
    show(await fragment(`/view${path}${location.search}`, { signal }), shown !== address);
    shown = address;
    pause = Number(page.firstElementChild?.getAttribute("data-pause") ?? pause);
    complain("");
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof Refusal && error.status === 401) return signOut("Your session has ended.");
    if (shown !== address) page.replaceChildren();
    complain(explain(error) + (page.hasChildNodes() ? "; what you see may be out of date" : ""));
  }
  followLog();
  timer = setTimeout(refresh, pause * 1000);
}

/** @param {string} message */
function signOut(message) {
  keep(null);
  shown = "";
  complain(message);
  void refresh();
}

/** @param {string} text A link, or a token. */
async function signIn(text) {
  try {
    const secret = text.replace(/\s/g, "").match(SECRET)?.[0] ?? "none";
    /** @type {import("./host.js").Session} */
    const fresh = await (await ask("/act/sign-in", { method: "POST" }, secret)).json();
    const user = session()?.user ?? fresh.user;
    // Anybody with an account can send a link of their own.
    if (user === fresh.user || confirm(`Sign in as ${fresh.user}, in place of ${user}?`)) keep(fresh);
    shown = "";
    complain("");
  } catch (error) {
    const isStale = error instanceof Refusal && error.status === 401;
    complain(isStale ? "That link or token is used up, expired or mistyped." : explain(error));
  }
}

async function arrive() {
  const { hash } = location;
  if (SECRET.test(hash)) {
    history.replaceState(null, "", location.pathname + location.search);
    await signIn(hash);
  }
  await refresh();
}

/** @param {string} address */
function go(address) {
  history.replaceState({ top: scrollY, link: address }, "");
  history.pushState(null, "", address);
  shown = "";
  void refresh();
}

/** @param {HTMLFormElement} form */
function filter(form) {
  if (!form.checkValidity() || !form.isConnected) return;
  const fields = Array.from(new FormData(form), ([name, value]) => [name, String(value)]);
  const query = new URLSearchParams(fields.filter(([, value]) => value)).toString();
  history.replaceState(null, "", location.pathname + (query && `?${query}`));
  shown = location.pathname + location.search;
  void refresh();
}

/** @param {HTMLFormElement} form @param {HTMLElement | null} button */
async function post(form, button) {
  const output = form.querySelector("output") ?? document.getElementById("answer");
  const question = button?.dataset.confirm;
  if (!output || output.ariaBusy || (question && !confirm(question))) return;
  [output.textContent, output.className, output.ariaBusy] = ["Working…", "quiet", "true"];
  try {
    const url = button?.getAttribute("formaction") ?? form.action;
    output.replaceChildren(await fragment(url, { method: "POST", body: new FormData(form) }));
    output.className = "";
  } catch (error) {
    [output.textContent, output.className] = [explain(error), "bad"];
  }
  output.ariaBusy = null;
  await refresh();
}

document.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  if (form !== signInForm) return form.method === "post" ? post(form, event.submitter) : filter(form);
  await signIn(/** @type {HTMLInputElement} */ (part("token")).value);
  form.reset();
  await refresh();
});

let typing = 0;
page.addEventListener("input", ({ target }) => {
  const form = target instanceof Element && target.closest("form.filters");
  clearTimeout(typing);
  if (form instanceof HTMLFormElement) typing = setTimeout(() => filter(form), TYPING_PAUSE_MS);
});

document.addEventListener("click", (event) => {
  const address = event.target instanceof Element && event.target.closest("a")?.getAttribute("href");
  if (!address || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(address);
});

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (!(target instanceof HTMLElement) || event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input, select, textarea")) {
    if (key !== "Escape") return;
    // A search box would also empty itself.
    event.preventDefault();
    return target.blur();
  }
  const rows = Array.from(page.querySelectorAll("a[data-row]"));
  const step = { j: 1, k: -1 }[key];
  const next = key === "/" ? page.querySelector("[type=search]") : step && rows[rows.indexOf(target) + step];
  if (next instanceof HTMLElement) {
    event.preventDefault();
    next.focus();
  }
  sections[Number(key) - 1]?.click();
});

part("sign-out").addEventListener("click", async () => {
  await ask("/act/sign-out", { method: "POST" }).catch(() => {});
  signOut("");
});

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
part("theme").addEventListener("click", () => {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || usual) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
});

addEventListener("popstate", arrive);
addEventListener("storage", refresh);
document.addEventListener("visibilitychange", refresh);
void arrive();
