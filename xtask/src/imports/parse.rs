//! Parses a crate's files, and lists the names that each module defines, imports and uses.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{TokenStream, TokenTree};
use syn::{
    Attribute, ImplItem, Item, Type, UseTree, Visibility,
    visit::{self, Visit},
};

/// The segments of a path. A module's path starts with `crate`.
pub type Path = Vec<String>;
pub type Modules = BTreeMap<Path, Module>;

#[derive(Default)]
pub struct Module {
    pub file: String,
    pub items: BTreeSet<String>,
    /// What each name that a `use` brings in stands for.
    pub imports: BTreeMap<String, Path>,
    pub globs: Vec<Path>,
    /// Every path in its code and in its private `use` lines.
    pub paths: BTreeSet<Path>,
    /// The type and the name of each member of its inherent `impl` blocks.
    pub methods: Vec<(Path, String)>,
    /// Every name that follows a dot or `::`, and so may be a method.
    pub calls: BTreeSet<String>,
}

/// `read` returns the text of a file, given its path from the crate's `src` folder.
pub fn modules(read: &dyn Fn(&str) -> Option<String>) -> Modules {
    let mut parser = Parser {
        read,
        modules: Modules::new(),
        current: vec!["crate".to_owned()],
    };
    parser.parse_file(&["lib.rs".to_owned()]);
    parser.modules
}

struct Parser<'a> {
    read: &'a dyn Fn(&str) -> Option<String>,
    modules: Modules,
    current: Path,
}

impl Parser<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn parse_file(&mut self, candidates: &[String]) {
        let (file, text) = candidates
            .iter()
            .find_map(|file| Some((file, (self.read)(file)?)))
            .unwrap_or_else(|| panic!("none of {candidates:?} exists"));
        self.module().file = file.clone();
        self.visit_file(&syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}")));
    }

    fn add_use(&mut self, mut path: Path, tree: &UseTree, is_private: bool) {
        let (original, name) = match tree {
            UseTree::Path(tree) => {
                path.push(tree.ident.to_string());
                return self.add_use(path, &tree.tree, is_private);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add_use(path.clone(), tree, is_private);
                }
                return;
            }
            UseTree::Glob(_) => return self.module().globs.push(path),
            UseTree::Name(tree) => (&tree.ident, None),
            UseTree::Rename(tree) => (&tree.ident, Some(tree.rename.to_string())),
        };
        if original != "self" {
            path.push(original.to_string());
        }
        // A trait is used without being named, so the import itself must count.
        if is_private {
            self.module().paths.insert(path.clone());
        }
        let name = name.or(path.last().cloned()).unwrap_or_default();
        self.module().imports.insert(name, path);
    }

    fn add_path(&mut self, path: Path) {
        self.module().calls.extend(path.iter().skip(1).cloned());
        self.module().paths.insert(path);
    }
}

impl Visit<'_> for Parser<'_> {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Mod(item) => (&item.attrs, None),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Use(item) => (&item.attrs, None),
            _ => return visit::visit_item(self, item),
        };
        if !is_test_only(attributes) {
            self.module().items.extend(name.map(ToString::to_string));
            visit::visit_item(self, item);
        }
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let parent_file = self.module().file.clone();
        self.current.push(item.ident.to_string());
        if item.content.is_some() {
            self.module().file = parent_file;
            visit::visit_item_mod(self, item);
        } else {
            let stem = self.current[1..].join("/");
            self.parse_file(&[format!("{stem}.rs"), format!("{stem}/mod.rs")]);
        }
        self.current.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let is_private = matches!(item.vis, Visibility::Inherited);
        self.add_use(Path::new(), &item.tree, is_private);
    }

    fn visit_item_impl(&mut self, block: &syn::ItemImpl) {
        if let (None, Type::Path(owner)) = (&block.trait_, &*block.self_ty) {
            for member in &block.items {
                let name = match member {
                    ImplItem::Fn(method) => method.sig.ident.to_string(),
                    ImplItem::Const(constant) => constant.ident.to_string(),
                    _ => continue,
                };
                self.module().methods.push((segments(&owner.path), name));
            }
        }
        visit::visit_item_impl(self, block);
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_test_only(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        self.module().calls.insert(call.method.to_string());
        visit::visit_expr_method_call(self, call);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.add_path(segments(path));
        visit::visit_path(self, path);
    }

    /// The arguments of macros and attributes have no fixed grammar, so paths are read from tokens.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let (mut path, mut punctuation) = (Path::new(), String::new());
        for token in tokens.clone() {
            match &token {
                TokenTree::Punct(mark) => {
                    punctuation.push(mark.as_char());
                    continue;
                }
                TokenTree::Ident(name)
                    if punctuation.ends_with('.') && !punctuation.ends_with("..") =>
                {
                    self.module().calls.insert(name.to_string());
                }
                TokenTree::Ident(name) => {
                    if punctuation != "::" {
                        self.add_path(std::mem::take(&mut path));
                    }
                    path.push(name.to_string());
                }
                TokenTree::Group(group) => self.visit_token_stream(&group.stream()),
                TokenTree::Literal(_) => {}
            }
            punctuation.clear();
        }
        self.add_path(path);
    }
}

fn segments(path: &syn::Path) -> Path {
    let names = path.segments.iter();
    names.map(|segment| segment.ident.to_string()).collect()
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes
        .iter()
        .filter_map(|attribute| attribute.meta.require_list().ok())
        .any(|list| list.path.is_ident("cfg") && list.tokens.to_string() == "test")
}
