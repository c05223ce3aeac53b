// Brings a page up to date in place, so that focus, selections and scrolling survive.

/**
 * Children with ids are matched by them. One marked `data-keep` is left as it is.
 * @param {Node} old @param {Node} fresh
 */
export function morph(old, fresh) {
  const idOf = (/** @type {Node} */ node) => (node instanceof Element ? node.id : "");
  const wanted = new Set(Array.from(fresh.childNodes, idOf));
  const known = new Map(Array.from(old.childNodes, (child) => [idOf(child), child]));
  for (const [id, child] of known) if (id && !wanted.has(id)) child.remove();
  let next = old.firstChild;
  for (const child of Array.from(fresh.childNodes)) {
    const id = idOf(child);
    while (id && known.has(id) && next && !idOf(next)) {
      const spare = next;
      next = next.nextSibling;
      spare.remove();
    }
    const same = id ? known.get(id) : next && !idOf(next) && next.nodeName === child.nodeName ? next : null;
    if (same && same === next) next = same.nextSibling;
    else old.insertBefore(same ?? child, next);
    if (same) update(same, child);
  }
  while (next) {
    const spare = next;
    next = next.nextSibling;
    spare.remove();
  }
}

/** @param {ChildNode} old @param {ChildNode} fresh */
function update(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!(old.hasAttribute("data-keep") && fresh.hasAttribute("data-keep"))) {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of Array.from(fresh.attributes)) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    morph(old, fresh);
  }
}
