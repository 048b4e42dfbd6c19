"""Single sign-on by OpenID Connect.

`provider` speaks the protocol. `accounts` binds what it says to users and their roles, `flows` signs people
in, and `rechecks` keeps their roles up to date. Requests are authenticated from the database alone.
"""
