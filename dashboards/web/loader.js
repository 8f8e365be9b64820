// Plotly is 5 MB of code. As a script of its own it is compiled on another thread, while this one
// reads the documents and fills in the tables.

const plotlyLoaded = new Promise((onload) => {
  const text = document.getElementById("plotly");
  const code = new Blob(["//# allFunctionsCalledOnLoad\n", text.text], { type: "text/javascript" });
  const script = Object.assign(document.createElement("script"), { onload });
  script.nonce = document.currentScript.nonce;
  script.src = URL.createObjectURL(code);
  text.replaceWith(script);
});
