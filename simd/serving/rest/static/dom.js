// Everything on the page is built from elements and text nodes, so no name or log line is ever read as markup.

export const byId = (id) => document.getElementById(id);

// h("td.figure.quiet", "text", child)
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

export const titled = (element, title) => Object.assign(element, { title: title ?? "" });

// Edits in place, so that the user's focus, selection and half-made click survive.
export function fill(parent, ...children) {
  children.forEach((child, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(child);
    else if (present.nodeName !== child.nodeName) present.replaceWith(child);
    else if (!present.isEqualNode(child)) patch(present, child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patch(present, wanted) {
  if (present instanceof Text) {
    present.data = wanted.data;
    return;
  }
  for (const name of present.getAttributeNames()) if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (name === "style") present.style.cssText = value; // The content policy forbids the attribute.
    else present.setAttribute(name, value);
  }
  fill(present, ...wanted.childNodes);
}

// Keeps one child of `parent` for each item, in order.
export function syncList(parent, items, create, update) {
  const stale = new Map([...parent.children].map((child) => [child.dataset.id, child]));
  const elements = items.map((item) => {
    const element = stale.get(item.id) ?? create(item);
    stale.delete(item.id);
    element.dataset.id = item.id;
    update(element, item);
    return element;
  });
  stale.forEach((element) => element.remove());
  elements.forEach((element, index) => {
    if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
  });
}
