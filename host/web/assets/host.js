// Requests to the host, and the session that they are made in.

/** @typedef {{ secret: string, user: string }} Session */

const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

/** The host's own words for why it would not. */
export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @returns {Session | null} */
export function session() {
  return JSON.parse(localStorage.getItem("session") ?? "null");
}

/** @param {Session | null} kept */
export function keep(kept) {
  localStorage.setItem("session", JSON.stringify(kept));
}

/** @param {string} url @param {RequestInit} options @returns {Promise<Response>} */
export async function ask(url, options = {}, secret = session()?.secret) {
  const headers = { authorization: `Bearer ${secret}`, "heddle-zone": ZONE };
  const answer = await fetch(url, { ...options, headers });
  if (!answer.ok) throw new Refusal(answer.status, await answer.text());
  return answer;
}

/** The host has escaped all text in it. @param {string} url @param {RequestInit} options */
export async function fragment(url, options = {}) {
  const template = document.createElement("template");
  template.innerHTML = await (await ask(url, options)).text();
  return template.content;
}

/** @param {unknown} error */
export function explain(error) {
  return error instanceof Refusal ? error.message : "the host does not answer";
}
